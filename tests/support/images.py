"""A folder of images, with the stray files that real ones have."""

from PIL import Image


def paint(folder, count=10):
    for name, colour in (("dark", 20), ("light", 230)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            suffix, mode = [("png", "L"), ("JPG", "RGB"), ("PNG", "RGBA")][number % 3]
            image = Image.new("L", (32 + number, 32), colour).convert(mode)
            image.save(folder / name / f"{number}.{suffix}")
        (folder / name / "notes.txt").write_text("stray")
        (folder / name / "._0.png").write_text("stray")
    (folder / "README").write_text("stray")
    (folder / ".ipynb_checkpoints").mkdir()
    (folder / "empty").mkdir()
