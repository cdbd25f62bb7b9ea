#!/usr/bin/env python3
"""`earful decode --encoder zipformer FLAGS`"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This checkout, installed or not.
    from earful.cli.main import main

    main(["decode", "--encoder", "zipformer", *sys.argv[1:]])
