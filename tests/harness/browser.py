"""Headless Chromium, which reaches nothing but loopback."""

import contextlib
import os
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

from .system import unpack_debian_packages

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """Debian's build, which is unpacked in the build folder."""
    root = unpack_debian_packages("chromium-headless-shell", "fonts-dejavu-core", with_dependencies=True)
    libraries = [*root.glob("**/lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu/pulseaudio")]
    fonts = root.parent / f"fonts-{os.getpid()}.conf"
    folders = f"<dir>{root}/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>{root}/cache</cachedir>"
    aliases = "".join(
        f"<alias><family>{generic}</family><prefer><family>{family}</family></prefer></alias>"
        for generic, family in [
            ("system-ui", "DejaVu Sans"),
            ("sans-serif", "DejaVu Sans"),
            ("monospace", "DejaVu Sans Mono"),
        ]
    )
    fonts.write_text(f"<fontconfig>{folders}{aliases}</fontconfig>")
    environment: dict[str, str | float | bool] = dict(os.environ)
    environment |= {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "FONTCONFIG_FILE": str(fonts)}
    program = "usr/lib/chromium/chromium-headless-shell"
    # apt does not fetch a package that the machine has.
    executable = root / program if (root / program).exists() else f"/{program}"
    try:
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=executable, args=FLAGS, env=environment)
    finally:
        fonts.unlink()
