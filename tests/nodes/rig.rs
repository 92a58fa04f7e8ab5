//! The other tests here prove nothing unless the server and the link do as they are told.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::{Client, Error, NoTls};

use crate::support::{Postgres, wait_until};

async fn connect(url: &str) -> Result<Client, Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn is_silent(client: &Client, sql: &str) -> bool {
    timeout(Duration::from_millis(200), client.batch_execute(sql)).await.is_err()
}

#[tokio::test]
async fn the_link_and_the_server_fail_on_demand() {
    let database = Postgres::private(&[]).database();
    let link = database.link();
    let url = database.url_at(link.address);
    assert!(connect(&url.replace(database.password(), "wrong")).await.is_err());
    let client = connect(&url).await.unwrap();
    client.batch_execute("CREATE TABLE notes (note text)").await.unwrap();
    client.execute("INSERT INTO notes VALUES ($1)", &[&"early"]).await.unwrap();
    assert_eq!(link.queries(), 2);

    link.freeze();
    assert!(is_silent(&client, "INSERT INTO notes VALUES ('late')").await);
    assert_eq!(database.sql("TABLE notes"), "early");
    link.mend();
    client.batch_execute("SELECT").await.unwrap();

    link.strand();
    assert!(is_silent(&client, "INSERT INTO notes VALUES ('lost')").await);
    let client = connect(&url).await.unwrap();
    link.cut();
    assert!(client.batch_execute("SELECT").await.is_err());
    assert!(connect(&url).await.is_err());
    link.mend();

    database.server.crash();
    assert!(connect(&url).await.is_err());
    database.server.start();
    connect(&url).await.unwrap();
    assert!(database.server.log().contains("automatic recovery"));
    assert!(database.dump().contains("early\nlate\n\\."));

    let address = database.server.address();
    drop(database);
    wait_until("the server to go", || std::net::TcpStream::connect(address).is_err());
}
