"""The dashboard and the API reference, with all that they load."""

from fastapi import APIRouter

router = APIRouter()
