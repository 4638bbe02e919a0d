"""`liger-models generate`, from a checkout: python scripts/generate.py --model MODEL --prompt TEXT"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from liger_models.commands.main import main

    sys.exit(main(["generate", *sys.argv[1:]]))
