"""Choose a font that can draw a class's name."""

from functools import cache

from matplotlib import font_manager

from swin_det.errors import printable

_LONGEST_NAME = 28


@cache
def drawable(name: str, number: int) -> tuple[str, str]:
    """The text and the font file for a class. Where no installed font has the name's script, the
    text is "#" and the class's number, from 1, in place of empty boxes."""
    text = printable(name)
    text = text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."
    usual = font_manager.findfont("DejaVu Sans")  # comes with matplotlib
    if _covers(usual, text):
        return text, str(usual)
    for file in _installed_fonts():
        if _covers(file, text):
            return text, file
    return f"#{number + 1}", str(usual)


def _covers(file: str, text: str) -> bool:
    font = font_manager.get_font(file)
    return all(font.get_char_index(ord(character)) for character in text)


@cache
def _installed_fonts() -> list[str]:
    # Listed anew, since matplotlib's saved list misses a font that was installed after it.
    # The "last resort" font has a placeholder for every character.
    fonts = [font for font in font_manager.FontManager().ttflist if "Last Resort" not in font.name]
    fonts.sort(key=lambda font: (font.style != "normal", font.weight != 400, font.fname))
    return [font.fname for font in fonts]
