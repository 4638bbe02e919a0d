"""Compiles every kernel for one GPU, without that GPU: `python -m tests.kernels.compile_ahead sm_90 [CASE...]`.

The ops run on meta tensors at published sizes, and each launch is compiled with the very arguments it was given.
With `--once`, only each kernel's first launch is.
"""

import argparse
import json
import os
from collections import defaultdict
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)
os.environ["LIGER_MODELS_BACKEND"] = "triton"

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, create_function_from_signature

from liger_models.kernels.attention.decode import DecodePlan, decode_attention
from liger_models.kernels.delta.step import causal_conv_step, gated_delta_rule_step
from liger_models.kernels.experts import fp8_expert_activation
from liger_models.kernels.experts.fp8_grouped_matmul import arrange, cut_runs, grouped_matmul_fp8, grouped_outer_fp8
from liger_models.kernels.experts.grouped_matmul import grouped_matmul
from liger_models.kernels.losses.fp8_cross_entropy import encode_gradient
from liger_models.kernels.losses.linear_cross_entropy import head_loss
from liger_models.kernels.losses.sampling import sample
from liger_models.kernels.matmul import gated, overlapped
from liger_models.kernels.matmul.fp8_activation import gated_backward
from liger_models.kernels.matmul.fp8_quantize import E5M2, LoraUpdate, quantize
from liger_models.kernels.matmul.int2_matmul import int2_matmul
from liger_models.kernels.matmul.matmul_sum import in_one_pass
from liger_models.kernels.matmul.matvec import matvec
from liger_models.kernels.matmul.projection import Projection
from liger_models.kernels.matmul.skinny import skinny_matmul
from liger_models.kernels.optim.adamw import Update, adamw_update
from liger_models.kernels.optim.adamw_8bit import ByteUpdate, adamw_8bit_update
from liger_models.kernels.optim.compensated_add import compensated_add
from liger_models.kernels.runtime import tiles
from tests.kernels import layer_cases, loss_cases
from tests.kernels.cases import CASES, build, results
from tests.kernels.machine_code import overwritten_operands

# More sizes and options of the same kernels, which take time.
ONLY_BY_NAME = {name for name in layer_cases.CASES if "-" in name}
ONLY_BY_NAME |= loss_cases.CASES.keys() - {"jsd", "tvd", "linear_token_logprobs", "linear_jsd_loss"}
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), tiles.Platform("other", 108)),
    "sm_89": (GPUTarget("cuda", 89, 32), tiles.Platform("other", 128)),
    "sm_90": (GPUTarget("cuda", 90, 32), tiles.Platform("hopper", 132)),
    "sm_100": (GPUTarget("cuda", 100, 32), tiles.Platform("other", 148)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), tiles.Platform("other", 304, 64)),
}


def compile_launches(name, report, once=False):
    """From now on, a launch compiles its kernel for the target `name` and hands it to `report`."""
    target, platform = TARGETS[name]
    backend = make_backend(target)
    triton.knobs.compilation.disable_line_info = name != "sm_90"  # quicker, where no machine code is read
    seen = defaultdict(set)

    def run(kernel, *args, grid, warmup, **kwargs):
        if once and seen[kernel.fn]:
            return
        assert kwargs["enable_fp_fusion"]
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        built = triton.compile(
            (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *source),
            target=target,
            options=options.__dict__,
        )
        if built.hash not in seen[kernel.fn]:
            seen[kernel.fn].add(built.hash)
            report(kernel, built)

    JITFunction.run, tiles.META_STANDS_FOR = run, torch.device("cuda")
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))  # for `tl.target_info`
    tiles.platform = lambda device: platform
    torch.Tensor.nonzero = lambda x: x.new_empty(len(x), 1, dtype=torch.int64)  # a meta tensor has no values to count


@torch.inference_mode()
def launch_decoding(x):
    pages, q, index = x.view(8, 8, 2, 64, 128), x[:8].view(2, 32, 128), x[0, :2].int()
    plan = DecodePlan(index, index, index, x[:4, :6].int(), index, 32, 128)
    decode_attention(q, q[:, :8], q[:, :8], pages, index.long(), plan, scale=0.1, sinks=x[0, :32])
    qkv = causal_conv_step(x[:2], x[:, :4], x[:6].view(2, 3, 1024), index.long(), index)
    states = x[:128].float().view(2, 4, 128, 128)
    gated_delta_rule_step(qkv, x[:2, :4], x[:2, :4], x[0, :4], x[0, :4], states, index.long(), index)
    codes, scales = x[:, :512].byte().view(1024, 16, 32), x[:, :16].float()
    for weight, scale in (x, None), (codes, scales):
        maps = [Projection(weight, x[0], scale, x[:64], x[:, :64]), Projection(x[:256])]
        matvec(x[:1], maps)
        for rows in (16, 64):
            skinny_matmul(x[:rows], maps)
    grouped_matmul(x[:4], x.expand(32, -1, -1), x[0, :32].int())
    for rows in (4, 64):
        grouped_matmul(x[:rows], codes.expand(32, -1, -1, -1), x[0, :32].int(), scales.expand(32, -1, -1))
    logits = x.new_empty(2, 151936)
    sample(logits, logits, index.long(), index.long(), top_k=20, top_p=0.9)


def launch_fp8(x):
    """All in E5M2, since sm_80 has no E4M3."""
    scale, index, adapters = x.float().sum(), x[0].long(), [LoraUpdate(x[:16], x[:, :16], 2.0), None]
    quantize([x, x], E5M2, scale, stacked=True, adapters=adapters)
    quantize([x, x], E5M2, scale, codes=False, transposed=True, stacked=True, adapters=adapters)
    codes = encode_gradient(x, index, x[0].float(), x[0].float(), x.to(E5M2.dtype), 30.0, 1000)
    gated_backward(x, x, x, "silu", scale, scale, E5M2)
    runs = cut_runs(index[:8].int(), len(x))
    rows, transposed = arrange(codes, runs, index, 2, rows=True, transposed=True)
    grouped_matmul_fp8(rows, codes.view(8, 128, 1024), scale, runs, x.dtype)
    grouped_outer_fp8(transposed, transposed, scale, runs, x.dtype)
    fp8_expert_activation.E4M3, gating = E5M2, fp8_expert_activation.ExpertGating(x[0].float(), x[:8], 7.0, "silu")
    fp8_expert_activation.gated_gradients(x[:, :512], x, runs, gating, scale, scale, transposed=True, needs_dbias=True)
    plain = gating._make([gating[0], None, None, "silu"])
    fp8_expert_activation.gated_gradients(x[:, :512], x, runs, plain, scale, scale, transposed=True, needs_dbias=False)


def launch_everything(names, dtype=torch.bfloat16):
    for name in names or [name for name in CASES if name not in ONLY_BY_NAME]:
        call = build(name, "meta", published=True)
        outputs = results(call.op, [x.to(dtype).requires_grad_() for x in call.inputs])
        sum(y.sum() for y in outputs).backward()
    if not names:
        x = torch.empty(1024, 1024, dtype=dtype, device="meta")
        head_loss(x, x, x[0].long(), predict=True)
        options = dict(step=1, lr=1e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1, grad_scale=x.float().sum())
        launch_decoding(x)
        compensated_add(x, x.char(), x)
        in_one_pass([(x[:, :16], x[:16]), (x, x), (x, x), (x, x)], x[0])
        if overlapped.has_gluon(x.device):
            gated.gate_and_up([(x[:, :32],) * 3, (x, x, x)], "silu")
            gated.down_backward([(x, x)], x, x, "gelu_pytorch_tanh", in_place=False)
            head_loss(x, x.new_empty(50257, 1024), x[0].long(), predict=True)
        for rows in (1, 1024):
            int2_matmul(x[:rows].char(), x[:256].byte())
        launch_fp8(x)
        adamw_update([Update(x, x, x, x), Update(x, x, x.float(), x.float(), x.float())], **options)
        adamw_8bit_update([ByteUpdate(x, x, x.byte(), x.byte(), x[:, :4].float(), x[:, :4].float())], **options)


def report(kernel, built):
    if "wgmma" in built.asm.get("ptx", ""):
        assert not overwritten_operands(built.asm["cubin"]), f"ptxas miscompiled {kernel.fn.__name__}"
    print(json.dumps([kernel.fn.__module__, kernel.fn.__name__, built.metadata.shared]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--once", action="store_true")
    flags = parser.parse_args()
    compile_launches(flags.target, report, flags.once)
    launch_everything(flags.cases)
