"""---
title: Results
description: The committed reports, which `make reports` and `make tables` write.
---"""

from pathlib import Path
from runpy import run_path

# nbdev runs this script in the repository root, and renders the site from _proc.
print(run_path("site_generator/results.py")["write_results_pages"](Path("reports"), Path("_proc")))
