from typing import Any, NamedTuple


class WeightTransferInitRequest(NamedTuple):
    init_info: dict[str, Any]


class WeightTransferUpdateRequest(NamedTuple):
    update_info: dict[str, Any]
