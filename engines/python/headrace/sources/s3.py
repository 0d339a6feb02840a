"""Downloads an object, or everything under a prefix, from S3."""

import logging
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.contracts.errors import ConfigError, NoModelError
from headrace.contracts.extras import needs
from headrace.storage.cache_files import download_root
from headrace.storage.cached_folder import cached_folder

log = logging.getLogger(__name__)


def download_s3(url: str) -> Path:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError as error:
        raise ConfigError(f"{url}: reading from S3 {needs('s3')}") from error
    try:
        return _download(boto3.client("s3"), url)
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(f"{url}: cannot be downloaded: {error}") from error


def _download(client: Any, url: str) -> Path:
    bucket, _, key = url[len("s3://") :].rstrip("*").partition("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
    tags = {item["Key"]: item["ETag"] for page in pages for item in page.get("Contents", ()) if item["Key"][-1] != "/"}
    is_file = key in tags
    prefix = key[: key.rfind("/") + 1] if is_file else key and key.rstrip("/") + "/"
    wanted = {key: tags[key]} if is_file else {name: tag for name, tag in tags.items() if name.startswith(prefix)}
    if not wanted:
        raise NoModelError(f"{url}: there is nothing there")

    def fill(folder: Path) -> None:
        log.info("Downloading %d files from %s", len(wanted), url)
        for name in wanted:
            relative = PurePosixPath(name[len(prefix) :])
            if relative.is_absolute() or ".." in relative.parts:
                raise ConfigError(f"{url}: the key {name!r} lies outside the model's folder")
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, name, str(folder / relative))

    folder = cached_folder(download_root(), (url, wanted), fill)
    return folder / key[len(prefix) :] if is_file else folder
