"""What the names of operators, kernels and driver calls say about their work."""

import functools
import re

from lightning_gpustats._format.profile import TimeKind

_PRODUCT_OPERATOR = re.compile(
    r"aten::_?(?:(?:add|badd|scaled_|int_|grouped_|scaled_grouped_|sparse_|sparse_add)?b?mm(?:_v2|_activation)?_?"
    r"|(?:add)?mv_?|v?dot|trilinear|\w*convolution\w*|(?:slow|thnn)_conv\w+|conv_depthwise\w+"
    r"|(?:cudnn|miopen|mkldnn)_rnn(?:_layer)?(?:_backward)?|mkldnn_linear\w*|weight_int\dpack_mm\w*)"
    r"|mkldnn::_(?:linear|convolution)\w+|mkl::_mkl_linear"
)
# `scaled_dot_product_attention` itself is absent, since it may fall back on separate products and a softmax.
_ATTENTION_OPERATOR = re.compile(
    r"aten::_(?:scaled_dot_product_)?(?:flash|efficient|cudnn|fused)_attention\w*"
    r"|(?:flash_attn\w*|xformers\w*|torch_attn)::\w+"
)
_COMMUNICATION_KERNEL = re.compile(r"[nr]ccl", re.IGNORECASE)
# Inductor names its small kernels after every operator near them, products and attention included.
_COMPILED_SMALL_KERNEL = re.compile(r"triton_(?:poi|red|per|for|spl|unk)_")
_ATTENTION_KERNEL = re.compile(r"flash_(?:fwd|bwd)|fmha|attention|attn|sdpa", re.IGNORECASE)
_PRODUCT_KERNEL = re.compile(
    r"gemm|gemv|matmul|^Cijk_|^nvjet|^bmm_|^triton_(?:tem_|b?mm)|xmma|tensorop|[wd]grad|fprop|conv(?:olve|[123]d)",
    re.IGNORECASE,
)
_FUSABLE_KERNEL = re.compile(
    r"elementwise|reduce_kernel|norm|softmax|dropout|CatArray|multi_tensor_apply|::bn_|moments|GammaBeta", re.IGNORECASE
)
_WAIT = re.compile(r"(?:cuda|hip|cu)(?:(?:Stream|Device|Event|Ctx)Synchronize|Memcpy|MemcpyWithStream)(?:_\w+)?")


@functools.lru_cache(maxsize=4096)
def operator_kind(name: str) -> TimeKind:
    if _PRODUCT_OPERATOR.fullmatch(name):
        return "products"
    return "attention" if _ATTENTION_OPERATOR.fullmatch(name) else "other_kernels"


@functools.lru_cache(maxsize=4096)
def kernel_kind(name: str) -> TimeKind:
    """Names mislead, so beyond communication this serves only where the launching operator says nothing."""
    if _COMMUNICATION_KERNEL.search(name):
        return "communication"
    if _COMPILED_SMALL_KERNEL.match(name) or "elementwise" in name:
        return "other_kernels"
    if _ATTENTION_KERNEL.search(name):
        return "attention"
    return "products" if _PRODUCT_KERNEL.search(name) else "other_kernels"


@functools.lru_cache(maxsize=4096)
def is_fusable(kernel: str) -> bool:
    """Whether a compiler can merge such a kernel with its neighbours."""
    return not kernel.startswith("triton_") and "Fused" not in kernel and bool(_FUSABLE_KERNEL.search(kernel))


@functools.lru_cache(maxsize=256)
def is_wait(driver_call: str) -> bool:
    return bool(_WAIT.fullmatch(driver_call))


def is_compiled_region(name: str) -> bool:
    return name.startswith(("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph"))


@functools.lru_cache(maxsize=4096)
def short_kernel_name(name: str) -> str:
    """A kernel's name without its template's and function's arguments."""
    if name.startswith("Mem"):
        return name
    bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[(]" if bare.startswith("cutlass") else r"[<(]", bare)[0][:120] or name[:120]
