"""Single operators. Those that only a real card runs are given meta tensors."""

import pytest
import torch
from torch import nn

from lightning_gpustats._flops.counter import FlopCounter
from lightning_gpustats._flops.formulas import operator_flops

aten = torch.ops.aten
ones = torch.ones


def counted(function, device="cpu"):
    counter = FlopCounter(torch.device(device))
    try:
        counter.start()
        function()
        counter.stop()
        count = counter.count()
    finally:
        counter.close()
    assert not count.uncounted
    return count.work


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def by_name(operator, /, **arguments):
    """The formula's answer for these arguments, which must be in the operator's real schema."""
    parameters = operator._schema.arguments
    assert arguments.keys() <= {parameter.name for parameter in parameters}
    return operator_flops(operator._schema.name, str(operator._schema), [], arguments, None)


@pytest.mark.parametrize(
    ("function", "multiply_adds"),
    [
        (lambda: ones(3, 5) @ ones(5), 15),
        (lambda: ones(5) @ ones(5), 5),
        (lambda: torch.addmv(ones(3), ones(3, 5), ones(5)), 15),
        (lambda: torch.addr(ones(3, 5), ones(3), ones(5)), 15),
        (lambda: ones(3, 7).addmm_(ones(3, 5), ones(5, 7)), 105),
        (lambda: torch.mm(ones(3, 5), ones(5, 7), out=ones(3, 7)), 105),
        (lambda: torch.addbmm(ones(3, 7), ones(2, 3, 5), ones(2, 5, 7)), 210),
        (lambda: torch.baddbmm(ones(2, 3, 7), ones(2, 3, 5), ones(2, 5, 7)), 210),
        (lambda: torch.einsum("abi,ij->abj", ones(2, 3, 5), ones(5, 7)), 210),
        (lambda: ones(3, 5, dtype=torch.cfloat) @ ones(5, 7, dtype=torch.cfloat), 4 * 105),
        (lambda: torch.sparse.mm(torch.eye(6).to_sparse(), ones(6, 7)), 6 * 7),
        (lambda: torch.cdist(ones(30, 5), ones(40, 5)), 30 * 40 * 5),
        (lambda: torch.conv1d(ones(2, 4, 10), ones(6, 2, 3), dilation=2, groups=2), 2 * 6 * 6 * 2 * 3),
        (lambda: torch.conv3d(ones(1, 2, 4, 4, 4), ones(3, 2, 2, 2, 2)), 3 * 27 * 2 * 8),
        (lambda: ones(0, 5) @ ones(5, 7), 0),
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_matmuls(function, multiply_adds, context):
    with context():
        assert counted(function).model == pytest.approx(2 * multiply_adds)


def test_low_precision_matmuls_are_filed_under_their_dtypes():
    def matmuls():
        torch._int_mm(ones(32, 16, dtype=torch.int8), ones(16, 8, dtype=torch.int8))
        ones(4, 8, dtype=torch.bfloat16) @ ones(8, 2, dtype=torch.bfloat16)

    assert counted(matmuls).by_dtype == {"int8": 2 * 32 * 16 * 8, "bf16": 2 * 4 * 8 * 2}
    fp8 = torch.float8_e4m3fn
    scaled = by_name(aten._scaled_mm.default, **{"self": meta(32, 16, dtype=fp8), "mat2": meta(16, 48, dtype=fp8)})
    assert (scaled.flops, scaled.dtype) == (2 * 32 * 16 * 48, fp8)


def test_multi_head_attentions_fast_path():
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(3, 10, 16)
    with torch.no_grad():
        assert counted(lambda: attention(x, x, x)).model == 2 * 30 * 4 * 16**2 + 4 * 3 * 10**2 * 16


def test_cudnn_attention():
    heads = {"query": meta(2, 8, 32, 16), "key": meta(2, 2, 48, 16), "value": meta(2, 2, 48, 24), "is_causal": True}
    scores, mixing = 2 * 2 * 8 * 32 * 48 * 16, 2 * 2 * 8 * 32 * 48 * 24
    forward = by_name(aten._scaled_dot_product_cudnn_attention.default, **heads)
    backward = by_name(aten._scaled_dot_product_cudnn_attention_backward.default, **heads)
    assert (forward.flops, forward.is_causal) == (scores + mixing, True)
    assert (backward.flops, backward.recomputed, backward.is_causal) == (2 * (scores + mixing), scores, True)


def test_cudnn_attention_through_the_dispatcher():
    query, key, value = (meta(2, 8, 32, 16).requires_grad_() for _ in range(3))

    def step():
        aten._scaled_dot_product_cudnn_attention(query, key, value, None, True)[0].sum().backward()

    assert counted(step, "meta").model == 3 * 4 * 2 * 8 * 32 * 32 * 16


@pytest.mark.parametrize(("longest", "is_lower_bound"), [(32, False), (33, True)])
def test_packed_sequences_of_uneven_lengths_are_known_to_be_undercounted(longest, is_lower_bound):
    packed, offsets = meta(96, 8, 16), meta(4, dtype=torch.int32)
    call = {"query": packed, "key": packed, "value": packed, "cum_seq_q": offsets, "max_k": longest}
    assert by_name(aten._flash_attention_forward.default, **call).is_lower_bound is is_lower_bound


def test_attention_with_the_sequence_before_the_heads():
    expected = 4 * 3 * 8 * 32 * 32 * 16
    batched, packed, offsets = meta(3, 32, 8, 16), meta(96, 8, 16), meta(4, dtype=torch.int32)
    flash, efficient = aten._flash_attention_forward.default, aten._efficient_attention_forward.default
    assert by_name(flash, query=batched, key=batched, value=batched).flops == expected
    assert by_name(flash, query=packed, key=packed, value=packed, cum_seq_q=offsets).flops == expected
    packed = packed[None]
    assert by_name(efficient, query=packed, key=packed, value=packed, cu_seqlens_q=offsets).flops == expected


@pytest.mark.parametrize("input_needs_gradient", [True, False])
def test_cudnn_rnn(input_needs_gradient):
    lstm = nn.LSTM(10, 20, num_layers=2, bidirectional=True, proj_size=6, device="meta")
    call = {"input": meta(7, 3, 10), "weight": lstm._flat_weights, "weight_stride0": 5, "bidirectional": True}
    from_input = 2 * 21 * 2 * 80 * 10
    forward = from_input + 2 * 21 * 2 * (80 * 12 + 2 * (80 * 6 + 6 * 20))
    assert by_name(aten._cudnn_rnn.default, **call).flops == forward
    backward = by_name(aten._cudnn_rnn_backward.default, **call, output_mask=[input_needs_gradient, False, False, True])
    assert backward.flops == 2 * forward - (0 if input_needs_gradient else from_input)
    assert backward.kind == "rnn"


def test_convolution_backward_counts_only_the_wanted_gradients():
    convolution = nn.Conv2d(8, 12, 3, groups=4).requires_grad_(False)
    images = ones(2, 8, 10, 10, requires_grad=True)
    assert counted(lambda: convolution(images).sum().backward()).model == 2 * (2 * 2 * 64 * 12 * 2 * 9)


def test_a_jagged_batch_counts_its_real_rows():
    layer = nn.Linear(5, 7)
    rows = torch.nested.nested_tensor_from_jagged(ones(8, 5), torch.tensor([0, 3, 8]))
    assert counted(lambda: layer(rows)).model == 2 * 8 * 5 * 7
