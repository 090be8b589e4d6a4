create table items (id integer primary key, kind integer, label text);
insert into items select n, n % 7, md5(n::text) from generate_series(1, 50000) n;
create index on items (label);
update items set kind = kind + 10 where id % 5 = 0;
delete from items where id % 11 = 0;
vacuum analyze items;

begin;
delete from items;
rollback;

-- A sort that spills to files.
set work_mem = '64kB';
select md5(string_agg(label, '' order by label || id)) from items;
reset work_mem;

-- A join by parallel workers, through dynamic shared memory.
set parallel_setup_cost = 0;
set parallel_tuple_cost = 0;
set min_parallel_table_scan_size = 0;
explain (analyze, costs off, timing off, summary off) select count(*) from items where kind < 0;
select a.kind, count(*) from items a join items b on b.id = a.id + 1 group by 1 order by 1;

do $$ begin perform 1 / 0; exception when division_by_zero then raise notice 'caught'; end $$;
