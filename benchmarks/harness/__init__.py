"""What the scripts of benchmarks/ share beyond `fastgat.bench`, and an installed fastgat does not need."""
