"""From a model to an ONNX graph, by translating the jaxpr of its own prediction for one row.

| module | job |
| --- | --- |
| `schema` | the steps before and after the learner, and the metadata |
| `stand_ins` | what takes each base learner's place while the model is traced |
| `translate` | the walk over a jaxpr: constants, calls and loops |
| `elementwise`, `indexing`, `reductions`, `trees` | a rule for each primitive |
| `graph` | the nodes, as plain Python |
| `protobuf` | the file's contents; the only module that needs the `onnx` package |
"""
