"""Every registered operator has a record, and each record's good call is right."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hyperfuse._cli.samples import Sampler, as_tuple
from hyperfuse._torch.library import ops
from hyperfuse._torch.operator import operators
from records import load_records

each_record = pytest.mark.parametrize("record", load_records().values(), ids=load_records())


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}  # Of each operator's last call.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "hyperfuse":
            self.arguments[function.overloadpacket.__name__] = tree_map_only(
                torch.Tensor, torch.clone, args
            )
        return function(*args, **kwargs or {})


def as_leaf(tensor, trains=True):
    return tensor.detach().requires_grad_(trains and tensor.is_floating_point())


def constants_of(record):
    return ("weights", "log_q") if "loss" in record.function.__name__ else ("mask", "fill")


def calls_of(record, device):
    """Runs the good call without gradients, and then with them."""
    good = record.good(Sampler(device))
    trained = tree_map_only(torch.Tensor, as_leaf, good)
    trained |= {name: good[name] for name in constants_of(record) if name in good}
    with Calls() as calls:
        for changes in ({}, *record.other_forms):
            record.function(**good | changes)
            results = as_tuple(record.function(**trained | changes))
            if any("backward" in name for name in record.operators):
                sum(each.sum() for each in results).backward()
    return calls.arguments


def test_every_operator_has_a_record():
    names = {each.name.removeprefix("hyperfuse::") for each in torch._C._jit_get_all_schemas()}
    registered = {name for name in names if ops.verbose_schema(name)}
    assert len(registered) > 30
    assert {name for each in load_records().values() for name in each.operators} == registered


@each_record
def test_a_record_has_every_kind_of_call(record):
    assert record.random
    assert record.bad
    assert all(record.bad.values())


@each_record
def test_the_good_call_follows_the_formula(record, device):
    wide = tree_map_only(
        torch.Tensor,
        lambda x: x.double() if x.is_floating_point() else x,
        record.good(Sampler(device)),
    )
    results = as_tuple(record.function(**record.good(Sampler(device))))
    assert_close(results, as_tuple(record.formula(**wide)), rtol=1e-4, atol=1e-4, check_dtype=False)


@each_record
def test_the_good_call_reaches_its_operators_and_passes_opcheck(record, best_device):
    calls = calls_of(record, best_device)
    assert calls.keys() >= set(record.operators)
    for name in filter(operators.__contains__, record.operators):
        operator = operators[name]
        if "paged" in name:  # Unused pages hold NaN. test_paged_attention.py checks these.
            continue
        trains = operator.record is not None and "inference" not in name
        arguments = [
            as_leaf(value, trains and key not in constants_of(record))
            if torch.is_tensor(value)
            else value
            for key, value in zip(operator.defaults, calls[name], strict=False)
        ]
        assert set(torch.library.opcheck(operator.overload, arguments).values()) == {"SUCCESS"}
