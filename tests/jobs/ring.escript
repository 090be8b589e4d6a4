%% escript skips the first line.
%% Passes a number round a ring of processes, through a table on disk, and to a child.
-mode(compile).

relay(Next) -> receive Number -> Next ! Number + 1, relay(Next) end.

main(_) ->
    First = lists:foldl(fun(_, Next) -> spawn(fun() -> relay(Next) end) end, self(), lists:seq(1, 1000)),
    Sum = lists:foldl(fun(_, Number) -> First ! Number, receive Back -> Back end end, 0, lists:seq(1, 200)),
    {ok, Table} = dets:open_file(sums, []),
    ok = dets:insert(Table, {sum, Sum}),
    io:format("~p ~p~n", [erlang:system_info(emu_flavor), dets:lookup(Table, sum)]),
    ok = dets:close(Table),
    io:format("~s", [os:cmd("echo from a child")]).
