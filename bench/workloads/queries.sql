/* One round: inserts, indexes, joins, grouping, a window, an update and a deletion. */
create table item(id integer primary key, kind integer, name text);
insert into item
    select value, value * 48271 % 1009, printf('%x', value * 48271 % 2147483647)
    from generate_series(1, 100000);
create index by_name on item(name);
create table sale(item integer references item, day text, price real);
create index by_item on sale(item);
insert into sale
    select value * 7919 % 100000, date('2024-01-01', (value % 366) || ' days'), value % 997 / 4.0
    from generate_series(1, 50000);
select count(*) from item a join item b on b.name = substr(a.name, 1, 7);
select kind, count(*), max(name) from item group by kind order by 3 desc limit 3;
select strftime('%m', day), sum(price) from sale join item on item = id where kind < 500 group by 1;
select sum(place) from (select rank() over (partition by day order by price) as place from sale);
update item set name = upper(name) where kind < 200;
delete from sale where item in (select id from item where name like '1%');
select count(*), (select count(*) from sale) from item where name glob '*A*';
drop table sale;
drop table item;
