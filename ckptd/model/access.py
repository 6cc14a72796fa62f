"""Who may read a file, and what else a copy must carry over besides the bytes."""

from typing import NamedTuple


class Access(NamedTuple):
    """Permission bits, with the group and the owner that they speak of. With -1, either may be anyone."""

    mode: int
    group: int = -1
    owner: int = -1

    @property
    def is_public(self) -> bool:
        return self.mode & 0o044 == 0o044

    def limited_to(self, other: "Access") -> "Access":
        """Return it without the readers whom `other` keeps out."""
        if other.is_public:
            return self
        if other.mode & 0o040 and (self.is_public or self.group == other.group):
            return self._replace(mode=self.mode & ~0o007, group=other.group)
        return self._replace(mode=self.mode & ~0o077)

    def for_a_folder(self) -> "Access":
        """Return it so that whoever may read may also enter, and the owner may do anything."""
        return self._replace(mode=self.mode | 0o700 | (self.mode & 0o044) >> 2)


PUBLIC = Access(0o755)
PRIVATE = Access(0o600)


class Attributes(NamedTuple):
    """What a file, a folder or a symlink of a save is. It is stored in a mirror."""

    mode: int
    group: int
    is_folder: bool = False
    link: str | None = None  # the text of a symlink that leads to no file

    @property
    def access(self) -> Access:
        return Access(self.mode, self.group)
