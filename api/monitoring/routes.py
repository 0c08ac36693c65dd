"""The routes for operators and their monitors."""

from fastapi import APIRouter

router = APIRouter()
