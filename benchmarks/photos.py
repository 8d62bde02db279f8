"""Large JPEG photos through `predict` and `serve`, beside a plain script of Pillow and ONNX Runtime.

    python benchmarks/photos.py BUNDLE PHOTOS [--enlarge FOLDER --count 500]

The plain script runs the bundle's `fp32`, and so do the first two of ours. `--enlarge` first fills `PHOTOS` with
12-megapixel JPEGs, made from the small photos in that folder with a camera's grain added.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from serving import Server, exchange, serving

from edgeproof.runtime import InputShape, load

_SIZE = (4032, 3024)
_CLIENTS = 8
_ROUND = 100


def enlarge(small: Sequence[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    grain = np.random.default_rng(0).normal(0, 4, (*_SIZE[::-1], 1)).round().astype(np.int16)
    for file in small:
        large = np.asarray(Image.open(file).convert("RGB").resize(_SIZE, Image.Resampling.BICUBIC))
        Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(folder / f"{file.stem}.jpg", quality=92)


def plain(session: onnxruntime.InferenceSession, shape: InputShape, files: Sequence[Path]) -> list[int]:
    answers, method, side = [], Image.Resampling[shape.interpolation.upper()], shape.resize or shape.height
    for file in files:
        image = Image.open(file)
        ImageOps.exif_transpose(image, in_place=True)
        image = image.resize([length * side // min(image.size) for length in image.size], method).convert("RGB")
        left, top = round((image.width - shape.width) / 2), round((image.height - shape.height) / 2)
        pixels = np.asarray(image.crop((left, top, left + shape.width, top + shape.height)))
        answers.append(
            int(session.run(None, {"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})[0].argmax())
        )
    return answers


async def served(server: Server, files: Sequence[Path]) -> list[int]:
    waiting, answers = iter(files), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for file in waiting:
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {file.stat().st_size}\r\n\r\n"
            _, body = await exchange(reader, writer, head.encode() + file.read_bytes())
            answers[file] = json.loads(body)["index"]
        writer.close()

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return [answers[file] for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--enlarge", type=Path, metavar="FOLDER")
    parser.add_argument("--count", type=int, default=500)
    options = parser.parse_args()
    if options.enlarge:
        enlarge(sorted(options.enlarge.rglob("*.[jp][pn]g"))[: options.count], options.photos)
    files = sorted(options.photos.glob("*.jpg"))[: options.count]
    exact, default = load(options.bundle, variant="fp32", backend="cpu"), load(options.bundle)
    session = onnxruntime.InferenceSession(options.bundle / "fp32.onnx", providers=["CPUExecutionProvider"])
    with serving(options.bundle, "--variant", "fp32") as server:
        ways: dict[str, Callable[[Sequence[Path]], list[int]]] = {
            "plain": partial(plain, session, exact.input),
            "predict": lambda part: [each.index for each in exact.predict(part)],
            "serve": lambda part: asyncio.run(served(server, part)),
            f"predict, {default.variant}": lambda part: [each.index for each in default.predict(part)],
        }
        seconds, answers = dict.fromkeys(ways, 0.0), {name: [] for name in ways}
        for first in range(0, len(files), _ROUND):  # In turns, so that a noisy machine slows them alike.
            for name, way in ways.items():
                start = time.perf_counter()
                answers[name] += way(files[first : first + _ROUND])
                seconds[name] += time.perf_counter() - start
    print(f"{len(files)} photos of {np.mean([file.stat().st_size for file in files]) / 1e6:.1f} MB")
    for name in ways:
        same, gain = np.mean(np.equal(answers[name], answers["plain"])), seconds["plain"] / seconds[name]
        print(f"{name:28}{len(files) / seconds[name]:7.1f} a second{gain:6.1f} times{same:8.1%} the same answers")


if __name__ == "__main__":
    main()
