"""---
title: Configuration reference
description: The config fields, their values in each profile, and each method's options.
body-classes: reference
---"""

from runpy import run_path

# nbdev runs this script in the repository root.
print(run_path("site_generator/reference.py")["render_configuration_reference"]())
