"""---
title: API reference
description: Every public call of `vgosl`, with its parameters, defaults, result and errors.
body-classes: reference
toc-depth: 4
---"""

from runpy import run_path

# nbdev runs this script in the repository root.
print(run_path("site_generator/reference.py")["render_api_reference"]())
