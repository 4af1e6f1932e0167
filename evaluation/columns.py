"""What the columns of the results are called, and which way is better."""

_TITLES = {
    "dice": "Dice",
    "hd95": "HD95",
    "hd95_mm": "HD95 in mm",
    "nsd": "NSD",
    "nsd_05": "NSD 0.5",
    "nsd_10": "NSD 1.0",
    "iou": "IoU",
    "reference_ml": "Reference mL",
    "predicted_ml": "Predicted mL",
    "lesion_tp": "Lesions matched",
    "lesion_fp": "False positives",
    "lesion_fn": "Lesions missed",
    "lesion_small": "Small lesions",
    "lesion_filtered": "Specks filtered",
    "lesion_f1": "Lesion F1",
    "large_lesion_f1": "Large-lesion F1",
    "small_lesion_f1": "Small-lesion F1",
}
COUNTS = ("lesion_tp", "lesion_fp", "lesion_fn", "lesion_small", "lesion_filtered")
VOLUMES = ("reference_ml", "predicted_ml")


def title_of(column: str) -> str:
    if (plain := column.removeprefix("lesionwise_")) != column:
        return f"Lesion-wise {title_of(plain)}"
    return _TITLES.get(column, column.capitalize())


def is_distance(column: str) -> bool:
    return "hd95" in column


def is_share(column: str) -> bool:
    """Whether the column is a score between 0 and 1, where 1 is best."""
    return not is_distance(column) and column not in COUNTS + VOLUMES


def shown(column: str, value: float) -> str:
    """The value with as many digits as its column can tell apart."""
    if value != value:
        return "-"
    if column in COUNTS:
        return f"{value:.1f}".removesuffix(".0")
    digits = 5 if column in ("specificity", "accuracy") else 3 if is_share(column) else 2
    return f"{value:.{digits}f}"
