"""The second version also lists the names of its secrets."""

from service import Handler, serve


class ListingHandler(Handler):
    def do_GET(self) -> None:
        if self.path == "/":
            self.answer("select name from secrets order by name")
        else:
            super().do_GET()


serve(ListingHandler)
