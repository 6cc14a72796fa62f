"""An ultralytics detector on eight drawn pictures: train/weights/epoch0.pt to epoch5.pt, last.pt and best.pt.

The run is stopped after six of its ten epochs, since a finished one has the optimizer taken out of last.pt.
"""

import contextlib
import os
import tempfile

import torch
from PIL import Image, ImageDraw
from support.trainers import report_restored


class Stopped(Exception):
    pass


def import_yolo(scratch):
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": scratch}
    import ultralytics.data.utils
    from ultralytics.utils.nms import TorchNMS

    ultralytics.settings.update(sync=False)
    # It would download a font for its plots, which are turned off.
    ultralytics.data.utils.check_font = lambda name: None
    # torchvision's compiled operators do not load beside a CPU build of torch, and it cannot be imported
    # without these two.
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
    import torchvision

    torchvision.ops.nms = TorchNMS.nms
    return ultralytics.YOLO


def draw_data(folder):
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(8):
        picture = Image.new("RGB", (64, 64), (20 * number, 0, 0))
        ImageDraw.Draw(picture).rectangle((16, 16, 48, 48), "white")
        picture.save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [box]\n")
    return folder / "data.yaml"


def main(out_dir):
    def stop_after_six(trainer):
        if trainer.epoch == 5:
            raise Stopped

    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(Stopped):
        model = import_yolo(scratch)("yolo11n.yaml")
        model.add_callback("on_model_save", stop_after_six)
        small = {
            "imgsz": 64,
            "batch": 4,
            "nbs": 4,
            "workers": 0,
            "device": "cpu",
            "amp": False,
            "plots": False,
        }
        data = draw_data(out_dir / "data")
        model.train(
            data=data, project=out_dir, name="train", epochs=10, save_period=1, pretrained=False, **small
        )


def restore(out_dir, save, report):
    def note(trainer):
        report_restored(report, trainer.start_epoch - 1, trainer.ema.ema.half().state_dict())
        raise Stopped

    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(Stopped):
        model = import_yolo(scratch)(save)
        model.add_callback("on_train_start", note)
        model.train(resume=True)
