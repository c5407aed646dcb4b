"""Draws docs/images/gallery.png. Run it from anywhere: python docs/gallery.py"""

from pathlib import Path

from epochend.core import schedules
from epochend.core.utils import plotting

CALLS = [
    'constant(warmup="10%")',
    'linear(warmup="10%")',
    'cosine(warmup="10%", final=0.1)',
    "polynomial(power=2)",
    'wsd(warmup="5%", decay="30%")',
    'wsd(decay="30%", ease="1-sqrt")',
    "one_cycle()",
    'restarts("14.3%", growth=2)',
    'cyclic("25%", gamma=0.7)',
    'step("3 epochs", 0.5)',
    'multistep(["50%", "80%"], 0.3)',
    'exponential(0.5, "2 epochs")',
    'inverse_time(1, "1 epoch")',
    'inverse_sqrt(warmup="5%")',
    'repeat(ramp(1, 0.2, "25%"))',
    'linear() * restarts("20%")',
]


def render_gallery():
    exports = {name: getattr(schedules, name) for name in schedules.__all__}
    figure = plotting.create_blank_figure((12, 8))
    for call, axes in zip(CALLS, figure.subplots(4, 4, sharex=True, sharey=True).flat, strict=True):
        schedule = eval(call, exports)  # the title is then exactly the call that is drawn
        axes.plot(schedule.values(epochs=10, steps_per_epoch=100))
        plotting.label_axes(axes, "step", "factor", call).label_outer()
    return plotting.render_png(figure, dpi=90)


if __name__ == "__main__":
    (Path(__file__).parent / "images" / "gallery.png").write_bytes(render_gallery())
