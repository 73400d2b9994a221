"""What a gallery's file holds."""

from reid_fast.formats.database import Schema

GALLERY = Schema(
    noun="gallery",
    application=b"reid",
    format=1,
    statements=(
        # `edition` rises whenever stored vectors are changed or deleted, which tells a reader to read them all again.
        "CREATE TABLE about (model TEXT, checksum TEXT, dimension INTEGER, edition INTEGER, calibration BLOB)",
        "CREATE TABLE vectors (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, modality TEXT, vector BLOB)",
        "CREATE TABLE crops (id INTEGER PRIMARY KEY REFERENCES vectors ON DELETE CASCADE, png BLOB)",
        "INSERT INTO about (edition) VALUES (0)",
    ),
    command="reid-fast gallery add",
)
