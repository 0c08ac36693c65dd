"""Tokens and cost."""

from fastapi import APIRouter

router = APIRouter()
