"""Copies of the generated data set, with changes."""

import json
import shutil


def annotation_file(folder, split):
    return folder / "annotations" / f"instances_{split}.json"


def edited_copy(source, target, edit, splits=("train", "val")):
    """`edit` changes the parsed annotation file in place."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for split in splits:
        contents = json.loads(annotation_file(target, split).read_bytes())
        edit(contents)
        annotation_file(target, split).write_text(json.dumps(contents))
    return target


def for_each(section, change):
    def edit(contents):
        for record in contents[section]:
            change(record)

    return edit


def first(section, **fields):
    return lambda contents: contents[section][0].update(fields)


def renumbered(new_id):
    def edit(contents):
        for section in ("images", "categories", "annotations"):
            for record in contents[section]:
                for field in record.keys() & {"id", "image_id", "category_id"}:
                    record[field] = new_id(record[field])

    return edit
