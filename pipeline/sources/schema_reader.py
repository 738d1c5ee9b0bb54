"""Read a source by a model's schema, for a store that serves only to predict on."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.pipeline.sources.features import GENERATED_FEATURES_NOTE
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.schema import EdgeFeatures, StagedSource
from pathgcn.pipeline.sources.tabular.edge_table import EdgePlan, is_table_of_edges, plan_edges
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.schema_nodes import open_node_file
from pathgcn.pipeline.sources.tabular.schema_staging import EdgeSource, NewTables, stage_by_schema
from pathgcn.pipeline.sources.tabular.staging import describe_dropped_edges
from pathgcn.pipeline.sources.tabular.table import Table
from pathgcn.pipeline.sources.tabular.table_labels import write_table_labels
from pathgcn.pipeline.store.source_schema import SourceSchema

SCHEMA_FINGERPRINT = "the model's schema"  # A key of such a store's `sources`.


class _EdgeFiles(EdgeSource):
    def __init__(self, paths: list[Path], has_comments: bool | None, memory: int) -> None:
        self._paths, self._memory = paths, memory
        self.origin = str(paths[0])
        self.header = Table.open(paths[0], has_comments) if is_table_of_edges(paths[0]) else None

    def plan(self, writer: StageWriter, settings: PreprocessSettings, id_index: IdIndexWriter | None) -> EdgePlan:
        return plan_edges(writer, self._paths, settings, id_index, self._memory)


class SchemaReading(NamedTuple):
    schema: InputSchema
    allowed_features: list[str]  # The model's columns whose values may be mostly unseen.


@dataclass(frozen=True)
class SchemaReader(Reader[Any]):
    """Reads tables by the schema. Other formats have their own types, and are left to their `reader`."""

    reader: Reader[Any]
    reading: SchemaReading

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Any] | None:
        source = self.reader.detect(location, settings)
        return self.adapt_source(source) if source else None

    def adapt_source(self, source: Source[Any]) -> Source[Any]:
        """Give `source` the settings that apply to every format."""
        schema, given = self.reading.schema, self.reading.schema.settings
        settings = dataclasses.replace(
            source.settings,
            directed=given.directed,
            float16=given.float16,
            seed=given.seed,
            unknown_nodes=given.unknown_nodes,
            weight_column=None if schema.conventions.is_weighted else "none",
            edge_features=bool(schema.edge_columns),
        )
        digest = compute_digest(schema.conventions, schema.columns, schema.level, self.reading.allowed_features)
        return dataclasses.replace(
            source, settings=settings, fingerprints=source.fingerprints | {SCHEMA_FINGERPRINT: digest}
        )

    def stage(self, writer: StageWriter, source: Source[Any], memory: int) -> StagedSource:
        stage = self._stage_tables if source.edge_file_names else self.reader.stage
        staged = stage(writer, source, memory)
        return msgspec.structs.replace(staged, generated_columns=self.reading.schema.generated_columns or None)

    def _stage_tables(self, writer: StageWriter, source: Source[Any], memory: int) -> StagedSource:
        (schema, allowed_features), settings = self.reading, source.settings
        tables = NewTables(
            _EdgeFiles([source.files[name] for name in source.edge_file_names], schema.settings.comments, memory),
            open_node_file(Path(settings.nodes), schema) if settings.nodes else None,
            FeatureFile.open(Path(settings.features), schema.settings.comments, memory) if settings.features else None,
            settings.feature_rows,
        )
        unseen = schema.create_unseen_values(allowed_features)
        id_index, node_rows, nodes, pieces = stage_by_schema(writer, tables, schema, unseen, memory)
        notes = [note for note in nodes.notes if note != GENERATED_FEATURES_NOTE]
        if settings.unknown_nodes == "drop" and (remark := describe_dropped_edges(id_index, pieces)):
            notes.append(f"Edges {remark}.")
        labels = write_table_labels(id_index, node_rows, {}, schema.settings, [])
        edge_pieces = [piece for piece in pieces if len(piece.columns) > 1]
        return StagedSource(
            columns=nodes.columns,
            labels=nodes.encoder.create_schema(labels.level, labels.splits),
            edges=pieces,
            schema=SourceSchema(schema.tables, nodes.encoder.count_labels(writer.read("y_labels"))),
            notes=notes,
            dataset="",
            matrix=nodes.matrix,
            edge_features=EdgeFeatures(schema.edge_columns, edge_pieces) if schema.edge_columns else None,
        )
