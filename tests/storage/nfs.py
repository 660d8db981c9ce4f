"""nfs.py SERVER MOUNT: one host's view of the folder SERVER, as a FUSE file system.

As on NFS, a name that was once missing stays so until this host lists or changes its folder. As on
a mounted bucket, nothing can be renamed, linked, locked, appended to or overwritten. While the
file MOUNT.hung exists, nothing answers.
"""

import errno
import os
import sys
import time

import mfusepy as fuse

server, mount = sys.argv[1:]
missing = set()


def real(path):
    while os.path.exists(f"{mount}.hung"):
        time.sleep(0.02)
    return server + path


def refresh(folder):
    missing.difference_update([path for path in [*missing] if os.path.dirname(path) == folder])


def changing(path):
    refresh(os.path.dirname(path))
    return real(path)


def refuse(*_):
    raise fuse.FuseOSError(errno.ENOTSUP)


class Host(fuse.Operations):
    use_ns = True
    rename = link = symlink = truncate = flock = staticmethod(refuse)

    def getattr(self, path, fh=None):
        place = real(path)
        if path in missing or not os.path.lexists(place):
            missing.add(path)
            raise fuse.FuseOSError(errno.ENOENT)
        found = os.lstat(place)
        return {name: getattr(found, name) for name in ("st_mode", "st_size", "st_nlink")}

    def readdir(self, path, fh):
        refresh(path)
        return [".", "..", *os.listdir(real(path))]

    def mkdir(self, path, mode):
        os.mkdir(changing(path), mode)

    def rmdir(self, path):
        os.rmdir(real(path))

    def unlink(self, path):
        os.unlink(changing(path))

    def create(self, path, mode, flags):
        return os.open(changing(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def open(self, path, flags):
        return refuse() if flags & os.O_ACCMODE else os.open(real(path), os.O_RDONLY)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        real(path or "")
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        os.close(fh)


fuse.FUSE(Host(), mount, foreground=True, entry_timeout=0, attr_timeout=0, negative_timeout=0)
