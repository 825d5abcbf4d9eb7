"""Continue a sentence with GPT-2 and SmolLM2, and label a photo with ResNet-50.

The first run downloads about 900 MB of weights from the Hugging Face hub.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from bench.cli import new_parser
from bench.models import gpt2, resnet, smollm2
from bench.models.ops import LIBRARIES, Ops


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--text", default=gpt2.SENTENCE)
    parser.add_argument("--photo", type=Path, help=f"default: scikit-image's {resnet.PHOTO}")
    parser.add_argument("--ops", choices=LIBRARIES, default="primnorm", help="whose operations")
    args = parser.parse_args()
    if not args.text:
        parser.error("--text is empty")
    if args.photo:
        photo = np.asarray(Image.open(args.photo).convert("RGB"))
    else:
        photo = getattr(skimage.data, resnet.PHOTO)()
    ops = Ops(args.ops)
    print(f"GPT-2: {args.text} ->{gpt2.GPT2(ops).complete(args.text)}")
    print(f"SmolLM2: {args.text} ->{smollm2.SmolLM2(ops).complete(args.text)}")
    print(f"ResNet-50: {args.photo or resnet.PHOTO} -> {resnet.ResNet50(ops).label(photo)}")


if __name__ == "__main__":
    main()
