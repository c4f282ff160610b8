"""Times train steps, training interfaces, prediction and `laplace`, relative to AdamW and blrax."""

from pathlib import Path

import jax

from benchmarks import baselines, report
from benchmarks.speed import post_training, prediction, steps

TABLE_FACTORIES = {
    "steps": steps.make_model_table,
    "scan": steps.make_scan_table,
    "kronecker": steps.make_kronecker_table,
    "interfaces": steps.make_interface_table,
    "prediction": prediction.make_prediction_table,
    "serving": prediction.make_serving_table,
    "laplace": post_training.make_laplace_table,
    "scaling": post_training.make_scaling_table,
    "laplax": post_training.make_laplax_table,
    "estimators": post_training.make_estimator_table,
    "compile": steps.make_compile_table,
}


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument(
        "baselines_directory", type=Path, help="the directory that contains the blrax package"
    )
    parser.add_argument("--only", nargs="+", choices=TABLE_FACTORIES, help="the tables to compute")
    args = parser.parse_args()
    baselines.add_import_path(args.baselines_directory)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in args.only or TABLE_FACTORIES:
        report.publish_table(f"speed-{name}", TABLE_FACTORIES[name](), args.write)


if __name__ == "__main__":
    main()
