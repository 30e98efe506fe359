import sys
from pathlib import Path

from support import ROOT

sys.path += [str(ROOT / "examples"), str(Path(__file__).parent)]
