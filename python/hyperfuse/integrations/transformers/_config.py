"""The configuration of a model that mHC was added to.

Its file names a type of model that only we know. Otherwise transformers, or a server, would load
the folder without mHC and give wrong results.
"""

import json
from functools import cache
from typing import Any

MODEL_TYPE = "hyperfuse_mhc"


@cache
def config_class(host: Any) -> Any:
    """Returns a subclass of the host's, which keeps its `model_type` in memory."""

    def to_json_string(self: Any, *args: Any, **kwargs: Any) -> str:
        saved = json.loads(host.to_json_string(self, *args, **kwargs))
        return json.dumps(saved | {"model_type": MODEL_TYPE}, indent=2, sort_keys=True) + "\n"

    def get_config_dict(*args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, unused = host.get_config_dict(*args, **kwargs)
        return saved | {"model_type": host.model_type}, unused

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _new, (host,), vars(self)

    members = {
        "to_json_string": to_json_string,
        "get_config_dict": staticmethod(get_config_dict),
        "__reduce_ex__": reduce,
    }
    return type(host.__name__, (host,), members | {"__module__": host.__module__})


def _new(host: type) -> Any:
    return object.__new__(config_class(host))
