"""Steps with sparse or nested tensors, or with another thread's graph, train as they would and get their FLOPs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_gpustats import MFUMonitor
from tests.watching.running import BATCH, FLOPS, assert_same_weights, logged, train, watchers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*nested tensors")

#: Seven values, in a matrix of 4 by 4.
ADJACENCY = torch.eye(4) + torch.diag(torch.ones(3), 1)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize("multiply", [torch.matmul, torch.sparse.mm], ids=["matmul", "sparse.mm"])
def test_a_sparse_matmul_and_its_gradient_count_the_stored_values(layout, multiply, tmp_path, messages, capfd):
    adjacency = ADJACENCY.to_sparse(layout=layout)
    assert_same_weights(tmp_path, lambda module, x: multiply(adjacency, module.network(x)))
    assert logged(tmp_path) == [pytest.approx(FLOPS + 2 * (2 * 7 * 8))]
    assert not messages.warnings
    assert "[W" not in capfd.readouterr().err


def test_the_sparse_products_of_graph_networks(tmp_path, messages):
    adjacency = ADJACENCY.to_sparse_csr()

    def step(module, x):
        torch.sparse.sampled_addmm(adjacency, x, x.T)
        return torch.sparse.mm(adjacency, module.network(x), "mean")

    assert_same_weights(tmp_path, step)
    assert logged(tmp_path) == [pytest.approx(FLOPS + 3 * (2 * 7 * 8))]
    assert not messages.warnings


@pytest.mark.cuda
def test_sparse_products_on_autograds_own_thread(tmp_path, messages):
    adjacency, threads = ADJACENCY.to_sparse_csr(), set()

    def multiply(gradient):
        threads.add(threading.get_ident())
        adjacency @ BATCH

    def step(module, x):
        (output := module.network(x)).register_hook(multiply)
        return output

    train(tmp_path, step, watchers(), accelerator="cuda")
    assert threads
    assert threading.get_ident() not in threads
    assert logged(tmp_path) == [FLOPS]  # The hook's matmul is on the CPU.
    assert not messages.warnings


def test_a_frozen_encoder_that_skips_padding(tmp_path, messages):
    padding = torch.arange(4) >= torch.tensor([[4], [2]])

    def network():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
        return nn.ModuleList([encoder.requires_grad_(False), nn.Linear(8, 8)])

    def step(module, x):
        with torch.no_grad():
            features = module.network[0].eval()(x.expand(2, 4, 8), src_key_padding_mask=padding)
        return module.network[1](features)

    assert_same_weights(tmp_path, step, network)
    layer = sum(2 * length * (4 * 8**2 + 2 * 8 * 16) + 4 * length**2 * 8 for length in (4, 2))
    assert logged(tmp_path) == [3 * layer + 2 * FLOPS]
    assert not messages.warnings


def test_training_on_nested_tensors_counts_their_real_rows(tmp_path, messages):
    def step(module, x):
        rows = module.network(torch.nested.as_nested_tensor([x[:3], x[3:]]))
        return torch.nested.to_padded_tensor(torch.bmm(rows, rows.transpose(1, 2)), 0.0)

    assert_same_weights(tmp_path, step)
    assert logged(tmp_path) == [FLOPS + 3 * 2 * 8 * (3**2 + 1**2)]
    assert not messages.warnings


def test_a_batch_whose_graph_was_made_by_a_thread_that_has_ended(tmp_path, messages):
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(lambda: BATCH.clone().requires_grad_() + 1).result()
    assert_same_weights(tmp_path, lambda module, x: module.network(x), batch=batch)
    assert logged(tmp_path) == [1.5 * FLOPS]
    assert not messages.warnings


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_with_a_live_graph_that_is_fitted_on_another_thread(tmp_path):
    network = nn.utils.weight_norm(nn.Linear(8, 8))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, tmp_path, lambda module, x: module.network(x), [MFUMonitor()], lambda: network).result()
    assert logged(tmp_path) == [FLOPS]


def test_a_subclass_hears_nothing_of_the_count(tmp_path):
    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            heard[-1].append(function)
            return super().__torch_function__(function, types, args, kwargs)

    heard = []
    for folder, callbacks in ((tmp_path / "plain", []), (tmp_path, [MFUMonitor()])):
        heard.append([])
        train(folder, lambda module, x: module.network(x.as_subclass(Logging)), callbacks)
    assert heard[0] == heard[1]
    assert logged(tmp_path) == [FLOPS]


def test_operators_that_raise_and_long_lists_are_counted_in_silence(tmp_path, messages, capfd):
    def step(module, x):
        with pytest.raises(RuntimeError, match="shapes"):
            x @ x
        torch.cat([x] * 5000)
        with torch.profiler.record_function('a "name"\nwith\\ anything'):
            return module.network(x)

    assert_same_weights(tmp_path, step)
    assert logged(tmp_path) == [FLOPS]
    assert not messages.warnings
    assert "[W" not in capfd.readouterr().err


def test_a_trace_with_symbolic_sizes_on_another_thread_is_not_counted(tmp_path, messages):
    trace = make_fx(lambda x: x @ x.T, tracing_mode="symbolic")
    with ThreadPoolExecutor(1) as pool:

        def step(module, x):
            assert "aten.mm" in pool.submit(trace, x).result().code
            return module.network(x)

        train(tmp_path, step, [MFUMonitor()])
    assert logged(tmp_path) == [FLOPS]
    assert not messages.warnings
