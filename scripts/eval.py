"""`liger-models eval`, from a checkout: python scripts/eval.py --model MODEL --dataset FILE"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from liger_models.commands.main import main

    sys.exit(main(["eval", *sys.argv[1:]]))
