"""What the commands for single trials share."""

import argparse
import json
from pathlib import Path
from typing import Any


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--requests", type=int, required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", type=Path, help="a data folder to use, in place of a new one")
    parser.add_argument("--out", type=Path, help="a file for the figures, in place of stdout")
    return parser.parse_args()


def hand_in(figures: dict[str, Any], out: Path | None) -> None:
    if out:
        out.write_text(json.dumps(figures))
    else:
        print(json.dumps(figures))
