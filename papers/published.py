"""What the papers report, in percent, and the settings of each column."""

# Each column is the kind of perturbation and its strength.
_GREY = (("noise", 100 / 255), ("FGSM", 0.3), ("FGSM", 0.5), ("PGD", 0.2), ("PGD", 0.3))
_COLOUR = (("noise", 35 / 255), ("FGSM", 5 / 255), ("FGSM", 8 / 255), ("PGD", 3 / 255), ("PGD", 5 / 255))
APODE_COLUMNS = {"mnist": _GREY, "svhn": _COLOUR, "cifar10": _COLOUR}

APODE_TABLE_1 = {
    "mnist": {
        "cnn": (98.7, 54.2, 15.8, 32.9, 0.0),
        "odenet": (99.4, 71.5, 19.9, 64.7, 13.0),
        "neural-sde": (98.9, 72.1, 22.4, 70.1, 15.5),
        "tisode": (99.6, 75.7, 26.5, 67.4, 13.2),
        "sodef": (99.5, 71.5, 23.5, 69.8, 15.5),
        "sonet": (99.5, 72.8, 20.4, 66.7, 13.6),
        "apode": (99.3, 75.7, 28.4, 77.4, 28.9),
        "tisode-apode": (99.6, 80.4, 40.9, 78.5, 37.5),
    },
    "svhn": {
        "cnn": (90.6, 25.3, 12.3, 32.4, 14.0),
        "odenet": (95.1, 49.4, 34.7, 50.9, 27.2),
        "neural-sde": (95.3, 56.6, 40.8, 59.7, 42.6),
        "tisode": (94.9, 51.6, 38.2, 52.0, 28.2),
        "sodef": (95.0, 55.1, 38.8, 59.9, 33.6),
        "sonet": (94.8, 52.3, 36.9, 55.7, 30.5),
        "apode": (95.9, 58.3, 42.6, 70.2, 49.1),
        "tisode-apode": (93.2, 58.8, 44.2, 69.5, 50.2),
    },
    "cifar10": {
        "cnn": (72.2, 16.5, 6.0, 29.8, 11.4),
        "odenet": (73.5, 20.0, 9.3, 30.8, 13.2),
        "neural-sde": (72.8, 22.7, 14.1, 33.9, 19.3),
        "tisode": (73.2, 19.6, 8.4, 30.8, 12.2),
        "sodef": (73.8, 21.3, 10.7, 37.4, 25.1),
        "sonet": (73.9, 22.8, 11.4, 35.1, 23.7),
        "apode": (74.3, 29.5, 16.2, 50.8, 33.8),
        "tisode-apode": (74.2, 30.1, 16.2, 49.8, 32.5),
    },
}

APODE_ARC = "The paper has APODE\\* 0.6 points above APODE under PGD, and its method 3.7 above ODENet under ARC."

# Tables I and IV: the error under noise, under blur, and under all corruptions.
DCC_CORRUPTIONS = {
    "resnet": (31.2, 29.8, 35.4),
    "densenet": (28.7, 27.5, 32.9),
    "standard-cnn": (38.5, 35.2, 42.7),
    "ensemble-cnn": (30.2, 28.7, 34.9),
    "dcc-ecnn": (25.3, 24.7, 30.1),
}
# Table II.
DCC_ACCURACY = {
    "cifar10": {"resnet": 93.2, "densenet": 94.0, "dcc-ecnn": 95.1},
    "cifar100": {"resnet": 72.8, "densenet": 74.3, "dcc-ecnn": 76.5},
}
# Tables III and V: the accuracy under FGSM and under PGD.
DCC_EPS = 0.03
DCC_ATTACKS = {
    "resnet": (25.3, 23.7),
    "densenet": (28.8, 25.2),
    "standard-cnn": (23.6, 19.2),
    "ensemble-cnn": (25.1, 24.8),
    "dcc-ecnn": (32.5, 29.3),
}
