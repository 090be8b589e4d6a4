/* Inserts, an index, a join, grouping and an update. */
create table item(id integer primary key, kind integer, name text);
insert into item
    select value, value * 48271 % 1009, printf('%x', value * 48271 % 2147483647)
    from generate_series(1, 1000000);
create index by_name on item(name);
select count(*) from item a join item b on b.name = substr(a.name, 1, 7);
select kind, count(*), max(name) from item group by kind order by 3 desc limit 3;
update item set name = upper(name) where kind < 200;
select count(*) from item where name glob '*A*';
