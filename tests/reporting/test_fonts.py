import matplotlib
from fontTools.ttLib import TTFont
from matplotlib import font_manager

from swin_det.reporting import overlay

FOUR_SCRIPTS = "\u4e00\u0e01\u0f40\ua000"


def test_a_name_that_no_font_has_is_shown_as_its_number():
    assert overlay.drawable("квадрат", 2)[0] == "квадрат"
    assert overlay.drawable(f"{FOUR_SCRIPTS}\U00013000", 2)[0] == "#3"


def test_the_font_is_the_one_that_matplotlib_is_set_to(tmp_path, monkeypatch):
    font, file = TTFont(font_manager.findfont("DejaVu Sans")), str(tmp_path / "new.ttf")
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap.update({ord(character): "A" for character in FOUR_SCRIPTS})
    font.save(file)
    installed = [
        *font_manager.fontManager.ttflist,
        font_manager.FontEntry(file, name="Four Scripts", size="scalable"),
    ]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", installed)
    with matplotlib.rc_context({"font.family": "Four Scripts"}):
        assert overlay.drawable(FOUR_SCRIPTS, 0) == (FOUR_SCRIPTS, file)
