"""The default small backbone downloads into an empty model cache."""

import os
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from huggingface_hub import constants

SCRIPT = """
from vgosl.models.pretrained import load_network
from vgosl.profiles import SMALL

load_network(SMALL["backbone"], pretrained=True)
"""


def skip_if_hub_is_unreachable():
    if constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    try:
        urllib.request.urlopen(urllib.request.Request(constants.ENDPOINT, method="HEAD"), timeout=20).close()
    except urllib.error.HTTPError as error:  # any HTTP status shows that the hub is reachable
        error.close()
    except OSError as error:
        pytest.skip(f"{constants.ENDPOINT} is unreachable: {error}")


@pytest.mark.slow
def test_backbone_downloads_with_timeouts_that_overflow_epoll(tmp_path):
    skip_if_hub_is_unreachable()
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
    environment = os.environ | timeouts | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, stdin=subprocess.DEVNULL, check=True, timeout=600
    )
    (weights_path,) = tmp_path.glob("hub/models--timm--*/snapshots/*/model.safetensors")
    assert weights_path.stat().st_size > 20e6  # ViT-Tiny has 5.7 million float32 parameters
