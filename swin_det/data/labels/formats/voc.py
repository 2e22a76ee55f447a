"""Pascal VOC: an XML file for each image, with `ImageSets` or as labelImg leaves them."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from defusedxml import DefusedXmlException, ElementTree

from swin_det.data.labels.formats import folders, image_sets
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.values import Record, Records, as_name, as_number

NAME, TITLE = "voc", "Pascal VOC"
SUFFIX, SIGN = ".xml", rb"<annotation[\s>]"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find(root: Path, tree: folders.Tree) -> list[Path]:
    with_xml = folders.folders_with(tree, SUFFIX, SIGN)
    return [folders.selected(each, NAME) for each in image_sets.splits_in(root, with_xml, "Main")]


def image_folder(labels: Path) -> Path:
    return folders.image_folder_for(_xml_folder(folders.on_disk(labels)[0]))


def _xml_folder(source: Path) -> Path:
    if source.is_dir():
        return source
    root = image_sets.root_of(source)
    return folders.child(root, "Annotations") or root


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    source = folders.on_disk(labels)[0]
    folder = _xml_folder(source)
    files = list(folders.files_below(folder, [SUFFIX], whole=source.is_file()))
    pictures = folders.files_below(images or folder, IMAGE_SUFFIXES, whole=True)
    index = folders.ImagesByStem(pictures, files)
    if source.is_file():
        files = image_sets.listed(source, files, problems)
    paths = {name: folder / name for name in files}
    records: list[Record] = []
    annotations: list[Record] = []
    for name, path in paths.items():
        if (root := _parsed(path, name, problems)) is None:
            continue
        image: Record = dict(id=len(records) + 1, label_file=path)
        image["file_name"] = index.labelled_by(name, root.findtext("filename"))
        for side in ("width", "height"):
            text = (root.findtext(f"size/{side}") or "").strip()
            image[side] = text if (stated := as_number(text)) is None else round(stated)
        records.append(image)
        for number, element in enumerate(root.findall("object"), start=1):
            if item := _object(element, f"{name}, object {number}", problems):
                annotations.append(item | dict(image_id=image["id"]))
    if difficult := sum(item["ignore"] for item in annotations):
        problems.note(
            f"{difficult} objects are marked difficult. They count as crowds, "
            "which are neither trained on nor scored."
        )
    return folders.with_named_classes(records, annotations, [source, *paths.values()])


def _parsed(path: Path, name: str, problems: Problems) -> Element | None:
    try:
        text = path.read_bytes().lstrip()
        # Only a DOCTYPE can define entities, and the parser that refuses them is far slower.
        has_doctype = b"<!DOCTYPE" in text.replace(b"\0", b"")
        root = ElementTree.fromstring(text) if has_doctype else fromstring(text)
    except DefusedXmlException:
        problems.error(
            "XML files that define entities", name, "They are not expanded; remove them."
        )
    except (ParseError, OSError, ValueError, LookupError) as error:
        problems.error("XML files that cannot be read", f"{name} ({error})", "Save them again.")
    else:
        if root.tag == "annotation":
            return root
        problems.warn(
            "XML files that are not VOC's", f"{name} (<{root.tag}>)", "They are left out."
        )
    return None


def _object(element: Element, place: str, problems: Problems) -> Record | None:
    name, box = element.findtext("name"), element.find("bndbox")
    corners = [None if box is None else box.findtext(corner) for corner in _CORNERS]
    numbers = [number for number in map(as_number, corners) if number is not None]
    outline = [as_number(point.text) for point in _children(element, "polygon")]
    if as_name(name) is None or len(numbers) < 4 or None in outline:
        remedy = "Each needs a <name>, and a <bndbox> with four numbers."
        problems.error("malformed objects", f"{place} ({name!r} at {corners})", remedy)
        return None
    (left, right), (top, bottom) = sorted(numbers[::2]), sorted(numbers[1::2])
    # Whole numbers count pixels from 1, with both ends inside. A single point is a stray click.
    first = all(n.is_integer() for n in numbers) and (left, top) != (right, bottom)
    left, top = (side - (first and side > 0) for side in (left, top))
    attributes = {a.findtext("name"): a.findtext("value") for a in _children(element, "attributes")}
    return dict(
        id=place,
        name=name,
        bbox=[left, top, right - left, bottom - top],
        segmentation=[[n - first for n in outline if n is not None]] if outline else None,
        ignore=int((element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")),
        attributes=attributes,
    )


def _children(element: Element, tag: str) -> list[Element]:
    """Return what the path `tag/*` would find, many times faster."""
    return [child for parent in element.findall(tag) for child in parent]
