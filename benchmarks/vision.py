"""SmolVLM's KL on prompts with images, after calibrating with and without images.

    python -m benchmarks.vision [--recipe NAME ...] [--calibrator NAME]

The photographs are the samples that come with scikit-image (its `skimage.data` credits each), and the captions are
model-written. Both calibrations have the same number of samples; no scoring image is among them.
"""

import json
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import quantize
from benchmarks.common import NO_EXTRAS, parser, print_table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("Describe this picture.", "What can you see here?", "Write a caption for the image.")
CALIBRATION = {
    "camera.png": "A man in a dark coat bends over a camera on a tripod, in a field with buildings far behind him.",
    "coins.png": "Rows of old coins lie on a dark cloth. They are worn, and differ a little in size.",
    "motorcycle_left.png": "A red motorcycle stands in a garage, in front of shelves that are full of boxes.",
    "page.png": "A scanned page of printed text about segmenting images, unevenly lit from one side.",
    "hubble_deep_field.jpg": "Hundreds of distant galaxies, as small yellow and blue smudges on a black sky.",
    "grass.png": "A close view of tangled blades of grass, in black and white.",
    "retina.jpg": "The back of a human eye: an orange disc crossed by branching blood vessels.",
    "color.png": "A wheel of colours that fade into one another and darken toward the centre.",
}
SCORING = {
    "astronaut.png": "A smiling astronaut in an orange flight suit sits beside her helmet. An American flag hangs on "
    "the left, and a model of the space shuttle stands on the right.",
    "chelsea.png": "The face of a tabby cat fills the frame. It has green eyes, a pink nose and long white whiskers, "
    "and it looks calmly at something just past the camera.",
    "coffee.png": "A small cup of espresso sits on a red saucer with a spoon beside it. The table under it is made of "
    "wooden boards, and the light comes from above.",
    "rocket.jpg": "A white rocket stands on its launch pad at dusk, between tall lattice towers. Floodlights shine at "
    "its base under a deep blue sky.",
    "horse.png": "The black silhouette of a horse, seen from the side against a white background. It stands still, "
    "with its head raised and its tail hanging down.",
    "brick.png": "A grey surface of bricks laid in long rows, photographed at an angle, so that the lines of mortar "
    "draw closer together toward the top.",
}


def image_task(captions: dict[str, str], path: Path) -> dict[str, object]:
    rows = (
        {"image": str(files("skimage.data") / name), "prompt": QUESTIONS[index % len(QUESTIONS)], "response": caption}
        for index, (name, caption) in enumerate(captions.items())
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": str(path), "processor": {"do_image_splitting": False}}


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--recipe", nargs="+", default=["nvfp4"])
    arguments.add_argument("--calibrator", default="max")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        text = {"builtin": "v1/chat"}
        mixes = {
            "text": {"tasks": {"chat": text}},
            "text and images": {"tasks": {"chat": text, "images": image_task(CALIBRATION, folder / "seen.jsonl")}},
            "scoring": image_task(SCORING, folder / "unseen.jsonl"),
        }
        for name, mix in mixes.items():
            (folder / f"{name}.yaml").write_text(json.dumps(mix))
        size = [f"calib.samples={2 * len(CALIBRATION)}", "calib.seq_len=128", f"eval.samples={len(SCORING)}"]
        settings = [
            *size,
            f"eval.data={folder / 'scoring.yaml'}",
            "eval.seq_len=256",
            "eval.fixtures=false",
            "overwrite=true",
            f"recipe.calibrator={options.calibrator}",
            *NO_EXTRAS,
        ]

        def rows():
            for recipe in options.recipe:
                for mix in ("text", "text and images"):
                    done = quantize.run(
                        recipe, MODEL, data=folder / f"{mix}.yaml", out=folder / "out", overrides=settings
                    )
                    scores = done.metrics["eval"]["scores"]
                    yield recipe, mix, f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}", scores["tokens"]

        print_table(("Recipe", "Calibrated on", "KL on image prompts", "Tokens scored"), rows())
    return 0


if __name__ == "__main__":
    sys.exit(main())
