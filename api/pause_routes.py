"""The routes that pause and resume work."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1", tags=["pauses"])
