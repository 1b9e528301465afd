"""The benchmark's list of cases."""

from dataclasses import replace

import torch

from hyperfuse._cli.bench.attention_cases import (
    Attention,
    AttentionHostTime,
    ContextsAndGroups,
    DenseBias,
    FullBias,
    KeyRanges,
    OneLong,
    Relative,
    Short,
    Tf32,
)
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.layer_cases import Layers, LayersHostTime
from hyperfuse._cli.bench.mhc_cases import ChainHostTime, HostTime, Mhc
from hyperfuse._cli.bench.paper_cases import ML_1M, PAPER_MODELS
from hyperfuse._cli.bench.ranking_cases import ROW_OPERATORS, RowOperator, Transducer
from hyperfuse._cli.bench.retrieval_cases import Loss, TopK
from hyperfuse._cli.bench.serving_cases import Cached, CachedLayer, Extend, Paged
from hyperfuse._cli.bench.time_bias_cases import TimeBias

_RANKING = Layers("ranking", dim=512, heads=8, sequences=256, longest=1024, kind="stu", targets=1)
_LONG_RANKING = Layers(
    "long_ranking", dim=1024, heads=4, sequences=32, longest=4096, kind="stu", targets=1
)
_RETRIEVAL = Layers("retrieval", dim=256, heads=8, sequences=1024, longest=200, kind="paper")
_SMALL_RETRIEVAL = replace(_RETRIEVAL, shape="small_retrieval", sequences=128)
_NVIDIA = Layers("nvidia", 1024, 4, 32, 4099, kind="nvidia", layers=8, are_equal=True)
_MLPERF = Layers(
    "mlperf", 512, 4, 10, 8848, "stu", layers=5, targets=2048, are_equal=True, trains=False
)
_LOSSES = [
    Loss(each.shape, sum(each.lengths), each.items, each.dim, each.negatives)
    for each in PAPER_MODELS
]


def suite(device: torch.device) -> list[Case]:
    if device.type == "cpu":
        return [
            *(Mhc(name, tokens) for name in ("pre", "post", "post_pre") for tokens in (1, 16, 512)),
            Mhc("post_pre", 512, trains=True),
            *(Mhc("post", 512, trains=True), Mhc("post", 2048), Mhc("post", 2048, trains=True)),
            *(
                Mhc(name, tokens, trains=trains)
                for name in ("distribute", "broadcast")
                for tokens in (512, 2048)
                for trains in (False, True)
            ),
            Attention(64, longest=1024, tokens=8192),
            *(
                kind(64, longest=1024, sequences=16, dtype=dtype, way=way)
                for kind in (Attention, Relative)
                for dtype in (torch.float32, torch.bfloat16)
                for way in ("forward", "both")
            ),
            *(
                TimeBias(dtype, backward)
                for backward in (False, True)
                for dtype in (torch.float32, torch.bfloat16)
            ),
            *(replace(_SMALL_RETRIEVAL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)),
            *(RowOperator(name, sequences=32) for name in ROW_OPERATORS),
            replace(ML_1M, shape="ml1m/batch16", users=16),
            replace(_LOSSES[0], shape="ml1m/t2048", rows=2048),
            TopK(256, 1_000_000, 128, 100, torch.float32),
        ]
    return [
        *PAPER_MODELS,
        *_LOSSES,
        replace(_LOSSES[1], is_skewed=True),
        replace(_LOSSES[1], shape="ml20m/r4096", negatives=4096, is_shared=True),
        *(
            Loss(f"t{rows}/v{items}", rows, items, 64, 128, is_skewed=is_skewed)
            for is_skewed in (False, True)
            for rows, items in ((20_000, 200_000), (200_000, 200_000), (20_000, 2_000_000))
        ),
        *(TopK(users, 1_000_000, 128, 100) for users in (256, 2560)),
        *(TopK(128, 695_762, 64, 200), TopK(1024, 855_776, 256, 200)),
        *(TopK(users, 10_000_000, 128, 100) for users in (1, 256)),
        *(
            Tf32(size, 1024, equal=True, tokens=32768, dtype=torch.float32, way="both")
            for size in (32, 64, 128)
        ),
        *(LayersHostTime(layers, dim) for dim in (64, 256) for layers in (1, 16)),
        *(_RANKING, replace(_RANKING, recompute=True), replace(_RANKING, autocast=True)),
        replace(_RANKING, recompute=True, targets_only=True),
        *(_NVIDIA, _MLPERF, replace(_MLPERF, targets_only=True)),
        *(Transducer(heads=8, trains=True), Transducer(heads=4, trains=False)),
        *(RowOperator(name) for name in ROW_OPERATORS),
        *(_LONG_RANKING, _RETRIEVAL, _SMALL_RETRIEVAL),
        *(Mhc(name, tokens) for name in ("pre", "post") for tokens in (1, 16, 512, 8192)),
        *(Mhc("post_pre", tokens) for tokens in (*(2**power for power in range(16)), 81920)),
        Mhc("post_pre_shifted"),
        *(
            HostTime("pre", 16),
            HostTime("post_pre", 16),
            ChainHostTime("post_pre", 16, trains=True),
        ),
        AttentionHostTime(64, longest=64, sequences=4),
        *(
            Mhc(name, width=width)
            for name in ("pre", "post_pre", "post_pre_shifted")
            for width in (1024, 5120, 7168)
        ),
        *(Mhc("post_pre", width=width) for width in (2048, 3072, 6144)),
        *(
            Mhc("post_pre", width=width, trains=True)
            for width in (1024, 2048, 3072, 5120, 6144, 7168)
        ),
        *(
            Mhc("post_pre", tokens, width, norm=True)
            for width in (4096, 7168)
            for tokens in (1, 16, 32, 128, 512, 8192)
        ),
        *(
            case
            for trains in (False, True)
            for case in (
                *(
                    Mhc("post_pre", trains=trains, dtype=dtype)
                    for dtype in (torch.float16, torch.float32)
                ),
                *(Mhc("post_pre", trains=trains, streams=streams) for streams in (2, 8)),
                Mhc("post_pre", trains=trains, mix_streams=False),
            )
        ),
        *(
            Mhc("post_pre", width=width, norm=True, trains=True)
            for width in (2048, 3072, 4096, 5120, 6144, 7168)
        ),
        Mhc("post_pre_shifted", norm=True, trains=True),
        *(Mhc("logits", trains=trains) for trains in (False, True)),
        *(Mhc(name) for name in ("distribute", "broadcast")),
        *(
            Mhc(name, trains=True)
            for name in ("post_pre", "pre", "post", "distribute", "broadcast")
        ),
        *(
            Attention(head_size, longest, equal, way=way)
            for way in ("forward", "backward")
            for head_size in (32, 64, 128, 256)
            for longest, equal in ((128, True), (1024, True), (4096, True), (4096, False))
        ),
        *(
            case
            for way in ("forward", "backward")
            for case in (
                *(
                    Short(size, longest, sequences=count, way=way)
                    for longest, count in ((200, 2048), (50, 8192))
                    for size in (64, 128, 256)
                ),
                OneLong(64, longest=16384, way=way),
                *(Attention(size, equal=True, window=256, way=way) for size in (64, 128)),
                *(DenseBias(size, 1024, equal=True, way=way) for size in (64, 128)),
                *(FullBias(size, 1024, equal=True, tokens=32768, way=way) for size in (64, 128)),
            )
        ),
        *(Cached(head_size) for head_size in (32, 64, 128, 256)),
        Cached(128, histories=1, length=16384),
        *(Paged(size, fp8=fp8) for fp8 in (False, True) for size in (64, 128, 256)),
        *(Paged(size, heads=8, kv_heads=2) for size in (64, 128, 256)),
        Paged(128, histories=8, length=4096 + 256, queries=256, are_targets=True),
        *(CachedLayer(), Extend()),
        *(
            kind(size, equal=True, way=way)
            for kind in (KeyRanges, ContextsAndGroups)
            for size in (64, 128)
            for way in ("forward", "backward")
        ),
        *(Relative(size, way=way) for way in ("forward", "backward") for size in (64, 128)),
        *(Relative(64, way="both"), Relative(64, sequences=16, way="both")),
        *(
            TimeBias(dtype, backward, order)
            for backward in (False, True)
            for dtype in (torch.float32, torch.bfloat16)
            for order in ("sorted", "shuffled", "equal")[: 2 + backward]
        ),
        *(
            Attention(32, 1024, equal=True, tokens=2048, heads=2, dtype=torch.float32, way=way)
            for way in ("forward", "both")
        ),
    ]
