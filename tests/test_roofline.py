"""The modelled time of benchmarks/roofline.py, on programs small enough to work out by hand."""

import math

import pytest

from benchmarks import roofline

LAUNCH, MEMORY, TF32 = roofline.LAUNCH_SECONDS, roofline.BYTES_PER_SECOND, 156e12
PARTS = """
%copying (a: f32[1000000]) -> f32[1000000] {
  %a = f32[1000000]{0} parameter(0)
  ROOT %b = f32[1000000]{0} copy(%a)
}
%idle (a: f32[1000000]) -> f32[1000000] {
  ROOT %a = f32[1000000]{0} parameter(0)
}
%row_in_place (a: f32[1000,1000], i: s32[]) -> f32[1000,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,1000]{1,0} slice(%a), slice={[0:1], [0:1000]}
  ROOT %b = f32[1000,1000]{1,0} dynamic-update-slice(%a, %row, %i, %i)
}
"""
COPY = LAUNCH + 8e6 / MEMORY


def seconds(operation, *shapes, **options):
    parameters = "".join(f"  %p{i} = {shape} parameter({i})\n" for i, shape in enumerate(shapes))
    text = f"{PARTS}ENTRY %main () -> () {{\n{parameters}  ROOT %result = {operation}\n}}"
    return pytest.approx(roofline.seconds(roofline.parse(text), **options))


@pytest.mark.parametrize(("kind", "rate"), [("f32", TF32), ("f16", 2 * TF32)])
def test_a_large_product_is_bound_by_its_arithmetic(kind, rate):
    matrix = f"{kind}[4096,4096]"
    call = f'({matrix}, s8[999]) custom-call(%p0, %p1), custom_call_target="__cublas$gemm"'
    call += ', backend_config={"lhs_contracting_dimensions":["1"]}'
    assert seconds(call, matrix, matrix) == LAUNCH + 2 * 4096**3 / rate


def test_a_convolution_and_its_gradients_do_the_same_work():
    image, kernel, output = "f32[8,64,64,256]", "f32[512,3,3,256]", "f32[8,64,64,512]"
    for target, result, operands in (
        ("Forward", output, (image, kernel)),
        ("BackwardInput", image, (output, kernel)),
        ("BackwardFilter", kernel, (image, output)),
    ):
        call = f"({result}, u8[0]) custom-call(%p0, %p1), dim_labels=b01f_o01i->b01f"
        call += f', custom_call_target="__cudnn$conv{target}"'
        assert seconds(call, *operands) == LAUNCH + 2 * 8 * 64 * 64 * 512 * 9 * 256 / TF32


def test_a_slice_and_an_update_move_only_their_part():
    fusion = "f32[1000,1000] fusion(%p0, %p1), kind=kLoop, calls=%row_in_place"
    assert seconds(fusion, "f32[1000,1000]", "s32[]") == LAUNCH + (4000 + 4000 + 4) / MEMORY


def test_a_loop_counts_as_often_as_it_runs():
    loop = "f32[1000000] while(%p0), condition=%idle, body=%copying"
    counted = loop + ', backend_config={"known_trip_count":{"n":"7"}}'
    assert seconds(counted, "f32[1000000]") == 7 * COPY
    assert math.isnan(seconds(loop, "f32[1000000]").expected)


def test_a_conditional_takes_its_slowest_branch_unless_asked():
    choice = "f32[1000000] conditional(%p0), branch_computations={%idle, %copying}"
    assert seconds(choice, "f32[1000000]") == COPY
    assert seconds(choice, "f32[1000000]", branch=min) == 0
