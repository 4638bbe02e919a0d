"""`liger-models export`, from a checkout: python scripts/export.py --model RUN --output-dir DIR"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from liger_models.commands.main import main

    sys.exit(main(["export", *sys.argv[1:]]))
