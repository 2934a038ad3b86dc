"""Whether utilisation, memory and the user's loss are in view as TensorBoard's Custom Scalars page opens in Chromium.

It trains on every visible card, and `--picture` saves what the browser shows.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Iterator

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from playwright.sync_api import sync_playwright
from tensorboard.program import TensorBoard

from benchmarks.harness import MLP, keep_quiet
from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor

WANTED = ("Loss", "GPU utilisation (%)", "GPU memory (MiB)")
WINDOW = {"width": 1500, "height": 760}
STEPS, WIDTH = 400, 512


class Model(MLP):
    """The simulator computes no values, so the logged loss is that of a regression that trains on the host."""

    def __init__(self) -> None:
        super().__init__(WIDTH)
        self.on_host = [torch.zeros(16)]

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        inputs, (weights,) = torch.randn(32, 16), self.on_host
        errors = inputs @ weights - inputs.sum(1) + torch.randn(32)
        weights -= 0.005 * errors @ inputs / 32
        self.log("train/loss", errors.square().mean().item())
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> Iterator[torch.Tensor]:
        """Loading becomes slow for the third quarter of the run."""
        batch = torch.ones(2**19, WIDTH, device=self.device)
        for step in range(STEPS):
            time.sleep(0.05 if 4 * step // STEPS == 2 else 0)
            yield batch


def train(folder: str) -> None:
    cards = torch.cuda.device_count()
    pl.Trainer(
        callbacks=[GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback(every_n_steps=50)],
        logger=TensorBoardLogger(folder, name=""),
        devices=cards,
        strategy=DDPStrategy(start_method="spawn", process_group_backend="gloo") if cards > 1 else "auto",
        precision="bf16-mixed",
        max_steps=STEPS,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model())


def charts_in_view(folder: str, picture: str | None) -> list[str]:
    board = TensorBoard()
    board.configure(logdir=folder, host="127.0.0.1", port=0, load_fast="false")
    address = board.launch()
    with sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(viewport=WINDOW)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(f"{address}#custom_scalars")
        cards = page.locator("tf-custom-scalar-multi-line-chart-card")
        cards.first.locator("path[d]").first.wait_for(state="attached")
        page.wait_for_load_state("networkidle")
        page.wait_for_timeout(2000)  # The lines are drawn after their data has come.
        if picture:
            page.screenshot(path=picture)
        in_view = []
        for card in cards.all():
            box = card.locator("tf-line-chart-data-loader").bounding_box()
            has_lines = card.locator(".line-plot path[d*='L']").count() > 0
            if has_lines and box and box["y"] + box["height"] <= WINDOW["height"]:
                in_view.append(card.evaluate("card => card.title"))
        return in_view


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", metavar="FILE.png")
    arguments = parser.parse_args()
    keep_quiet()
    picture = arguments.picture and os.path.abspath(arguments.picture)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The page shows the folder as it is given.
        train("lightning_logs")
        shown = charts_in_view("lightning_logs", picture)
    print(f"{torch.cuda.device_count()} card(s), in view: {', '.join(shown)}")
    print("target: " + ("met" if set(WANTED) <= set(shown) else "MISSED"))
