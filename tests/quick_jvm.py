"""An archive of the frontend's classes, which halves the start of each of the tests' many JVMs."""

import subprocess

from filelock import FileLock

from harness import Server, model_dir, saying
from headrace.cli.serve import JAR, JVM_OPTIONS, find_java


def archive_options(folder):
    """The JVM itself passes over an archive that was made for another jar or by another Java."""
    archive, classes = folder / f"{JAR.stat().st_mtime_ns}.jsa", folder / "classes.txt"
    with FileLock(folder / "lock"):
        if not archive.exists():
            for stale in folder.glob("*.jsa"):
                stale.unlink()
            listing = {"JAVA_OPTS": f"-XX:DumpLoadedClassList={classes}"}
            with Server([model_dir(folder / "model", code=saying("a"))], variables=listing) as server:
                server.ready().post("/invocations")
            dump = ["-Xshare:dump", f"-XX:SharedClassListFile={classes}", f"-XX:SharedArchiveFile={archive}"]
            subprocess.run([find_java(), *JVM_OPTIONS, *dump, "-cp", JAR], check=True, capture_output=True)
    return f"-XX:SharedArchiveFile={archive} -Xlog:disable"
