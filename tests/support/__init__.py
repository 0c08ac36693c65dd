"""What tests share: fixtures, stand-ins and clients."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
