"""Uploads that wait in the spool's file."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from localsgd_common.model.layout import bytes_of
from localsgd_server.transport.spool import Spool


@pytest.mark.parametrize("as_on_windows", [False, True])
def test_threads_read_back_each_upload_while_others_are_written(
    tmp_path, monkeypatch, as_on_windows
):
    if as_on_windows:
        monkeypatch.delattr(os, "preadv", raising=False)
    uploads = torch.arange(8 * 3001, dtype=torch.int32).view(8, -1)

    def write_and_read(buffer, values):
        buffer.write(0, bytes_of(values))
        spans = [slice(4 * start, 4 * start + 400) for start in range(0, 2900, 7)]
        return all(buffer.read(s, torch.int32).equal(values[s.start // 4 :][:100]) for s in spans)

    with closing(Spool(tmp_path, 4 * 3001, budget=20_000)) as spool, ThreadPoolExecutor(4) as pool:
        buffers = [spool.take() for _ in uploads]
        assert all(pool.map(write_and_read, buffers, uploads))
        for buffer, values in zip(buffers, uploads, strict=True):
            assert buffer.read(slice(0, 4 * 3001), torch.int32).equal(values)
    assert list(tmp_path.iterdir()) == []
