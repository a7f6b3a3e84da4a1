from hf_nullspace.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
