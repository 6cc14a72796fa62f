"""All that is known about one checkpoint before it is judged."""

from msgspec import Struct

from ckptd.history.changes import tensor_times
from ckptd.model.checkpoint import Location, Origin
from ckptd.model.files import Candidate, Naming
from ckptd.model.findings import Finding
from ckptd.model.reasons import Held, Reason
from ckptd.model.records import Annotation, CheckpointInfo, Manifest
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace


class Evidence(Struct, frozen=True):
    """A checkpoint's files and manifest, with what people and its trainer have said about it."""

    candidate: Candidate
    manifest: Manifest
    location: Location = Location.RUN
    origin: Origin | None = None
    annotations: tuple[Annotation, ...] = ()
    holds: tuple[Held, ...] = ()
    protections: tuple[Reason, ...] = ()
    is_called_latest: bool = False  # by a link or a pointer file
    # From outside its files, such as the trainer's own list of its checkpoints:
    findings: tuple[Finding, ...] = ()
    scores: Metrics = {}

    @property
    def key(self) -> str:
        return self.candidate.key

    @property
    def has_fixed_name(self) -> bool:
        return self.candidate.name.naming is Naming.FIXED

    @property
    def description(self) -> CheckpointInfo:
        reading = self.manifest.reading
        return reading.description if reading else CheckpointInfo("unknown", self.candidate.entries[0])

    @property
    def annotation(self) -> Annotation | None:
        """The annotation about this very checkpoint, and not about an earlier one of the same name."""
        return next(filter(self._is_subject_of, self.annotations), None)

    @property
    def awaits_digest(self) -> bool:
        """Whether only its digest can tell if an annotation is about it, as after a copy."""
        if self.annotation or self.manifest.verified_at:
            return False
        return any(
            annotation.identity and not (annotation.signature and self.manifest.signature)
            for annotation in self.annotations
        )

    def _is_subject_of(self, annotation: Annotation) -> bool:
        times = tensor_times(self.manifest.members)
        if annotation.written_ns == max(times, default=0):
            return True
        # It may have been made while only some of the entries were there.
        if len(self.candidate.entries) > 1 and not self.has_fixed_name and annotation.written_ns in times:
            return True
        if annotation.identity and self.manifest.identity:
            return annotation.identity == self.manifest.identity
        return annotation.signature is not None and annotation.signature == self.manifest.signature

    def is_accepted(self, finding: Finding) -> bool:
        """Whether someone has overruled this finding, here or in the original of this copy."""
        if not any(annotation.accepted for annotation in self.annotations) or not (
            annotation := self.annotation
        ):
            return False
        in_original = replace(finding, file=self.candidate.original_name(finding.file))
        return finding.label in annotation.accepted or in_original.label in annotation.accepted
