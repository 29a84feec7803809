"""The reader of checkpoints, against `torch.load`."""

import argparse
import collections
import os
import pathlib

import numpy as np
import pytest
import torch

from testbed import toy
from uapforge.core.models.torch_files import read_tensors


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_tensor_is_read_as_it_was_saved(tmp_path, protocol, zipped):
    whole = torch.arange(24.0).reshape(2, 3, 4)
    (noted := torch.ones(2)).note = "an attribute"
    tensors = {str(dtype)[6:]: whole.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.int64, torch.bool)}
    tensors |= {"view": whole[1, ::2].T, "scalar": whole[0, 0, 1], "empty": torch.empty(0, 3), "noted": noted}
    tensors |= {"parameter": torch.nn.Parameter(whole), "last": whole[None].to(memory_format=torch.channels_last)}
    tensors |= {"newer": whole.to(torch.uint16)} if zipped else {}
    trainer = [
        argparse.Namespace(lr=1e-3),
        np.float64(1),
        pathlib.Path("x"),
        collections.Counter([3]),
        {1},
        2**70,
        b"x",
    ]
    network = toy.small_cnn().state_dict()
    content = {"tensors": tensors, "nested": [None, ({0: network},)], "trainer": trainer}
    torch.save(content, tmp_path / "file", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    expected = {f"tensors.{k}": v for k, v in tensors.items()} | {f"nested.1.0.0.{k}": v for k, v in network.items()}
    torch.testing.assert_close(read_tensors(tmp_path / "file"), expected, rtol=0, atol=0)


def test_nothing_in_the_file_is_called(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": torch.ones(1), "trap": Trap()}, tmp_path / "file")
    assert [*read_tensors(tmp_path / "file")] == ["weight"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("hidden", [toy.small_cnn(), torch.eye(2).to_sparse(), torch.ones(2).untyped_storage()])
def test_tensors_that_cannot_be_read_are_not_passed_over(tmp_path, hidden):
    torch.save({"weight": torch.ones(1), "ema": hidden}, tmp_path / "file")
    with pytest.raises(ValueError, match="tensor"):
        read_tensors(tmp_path / "file")


def test_containers_that_hold_themselves_are_read_once(tmp_path):
    nested = []
    nested.append(nested)
    for _ in range(60):
        nested = [nested, nested]
    torch.save({"weight": torch.ones(1), "nested": nested}, tmp_path / "file")
    assert [*read_tensors(tmp_path / "file")] == ["weight"]
