from tbstore.cli import main

main(prog_name="tbstore")
